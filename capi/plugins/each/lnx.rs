//! The provider lnx as a plug-in.

weft_dso::export_provider!(weft_lnx::provider());
