//! The provider verbs as a plug-in.

weft_dso::export_provider!(weft_verbs::provider());
