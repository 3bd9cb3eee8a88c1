//! The provider udp as a plug-in.

weft_dso::export_provider!(weft_udp::provider());
