//! The provider rxd as a plug-in.

weft_dso::export_provider!(weft_rxd::provider());
