//! The provider rxm as a plug-in.

weft_dso::export_provider!(weft_rxm::provider());
