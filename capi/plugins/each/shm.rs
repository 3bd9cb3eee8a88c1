//! The provider shm as a plug-in.

weft_dso::export_provider!(weft_shm::provider());
