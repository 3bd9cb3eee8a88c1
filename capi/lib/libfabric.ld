/* What libfabric.so.1 exports, and under which versions. */

/* Defined in Rust. Naming them pulls them out of the static library. */
EXTERN(fi_version fi_strerror fi_tostr fi_tostr_r fi_fabric2 fi_open)
EXTERN(fi_log_enabled fi_log_ready fi_param_get fi_getparams fi_freeparams)

VERSION {
	FABRIC_1.0 {
		global:
			fi_getinfo; fi_dupinfo; fi_freeinfo; fi_fabric;
			fi_version; fi_strerror; fi_tostr;
			fi_log; fi_log_enabled;
			fi_param_define; fi_param_get; fi_getparams; fi_freeparams;
		local: *;
	};
	FABRIC_1.1 { global: fi_getinfo; fi_dupinfo; fi_freeinfo; fi_fabric; } FABRIC_1.0;
	FABRIC_1.2 { global: fi_getinfo; fi_dupinfo; fi_freeinfo; } FABRIC_1.1;
	FABRIC_1.3 { global: fi_getinfo; fi_dupinfo; fi_freeinfo; } FABRIC_1.2;
	FABRIC_1.4 { global: fi_tostr_r; } FABRIC_1.3;
	FABRIC_1.5 { global: fi_open; } FABRIC_1.4;
	FABRIC_1.6 { global: fi_log_ready; } FABRIC_1.5;
	FABRIC_1.7 { global: fi_getinfo; fi_dupinfo; fi_freeinfo; } FABRIC_1.6;
	FABRIC_1.8 { global: fi_getinfo; fi_dupinfo; fi_freeinfo; fi_fabric2; } FABRIC_1.7;
	FABRIC_1.9 { global: fi_getinfo; fi_dupinfo; fi_freeinfo; } FABRIC_1.8;
	FABRIC_1.10 { global: fi_getinfo; fi_dupinfo; fi_freeinfo; } FABRIC_1.9;
}
