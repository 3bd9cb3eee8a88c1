//! The provider tcp as a plug-in.

weft_dso::export_provider!(weft_tcp::provider());
