//! Each provider and hook as a plug-in, in `each/`. `make DSO="udp tcp"` builds them.
