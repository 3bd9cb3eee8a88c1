//! The hook trace as a plug-in.

weft_dso::export_hook!(weft_hooks::trace());
