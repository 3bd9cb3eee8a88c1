//! The provider efa as a plug-in.

weft_dso::export_provider!(weft_efa::provider());
