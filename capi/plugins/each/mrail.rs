//! The provider mrail as a plug-in.

weft_dso::export_provider!(weft_mrail::provider());
