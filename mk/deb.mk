# make deb        build a Debian package, which installs beside the system's libfabric

DEB_PREFIX := /usr/lib/weft
DEB_WORK = $(abspath $(STAGE)/deb)
DEB_ROOT = $(DEB_WORK)/debian/weft

.PHONY: deb

# The loader does not search the prefix, so programs that link to it must record its path.
deb:
	@mk/need dpkg-dev
	rm -rf "$(DEB_WORK)"
	$(MAKE) install PREFIX=$(DEB_PREFIX) DESTDIR="$(DEB_ROOT)"
	sed -i 's/^Libs: /&-Wl,-rpath,$${libdir} /' "$(DEB_ROOT)$(DEB_PREFIX)/lib/pkgconfig/libfabric.pc"
	install -Dm755 -t "$(DEB_ROOT)/usr/bin" packaging/with-weft
	install -Dm644 -t "$(DEB_ROOT)/usr/share/doc/weft" LICENSE-APACHE LICENSE-MIT
	install -Dm644 -t "$(DEB_ROOT)/DEBIAN" packaging/control
	touch "$(DEB_WORK)/debian/control"
	cd "$(DEB_WORK)" && needs=$$(dpkg-shlibdeps -O "$(DEB_ROOT)$(DEB_PREFIX)"/lib/libfabric.so.1 \
		"$(DEB_ROOT)$(DEB_PREFIX)"/bin/*) && echo "Depends: $${needs#*=}" >>debian/weft/DEBIAN/control
	printf 'Version: %s\nArchitecture: %s\n' "$$($(CARGO) pkgid -p weft | sed 's/.*[#@]//')" \
		"$$(dpkg --print-architecture)" >>"$(DEB_ROOT)/DEBIAN/control"
	chmod -R go-w,a+rX "$(DEB_ROOT)"
	dpkg-deb --root-owner-group --build "$(DEB_ROOT)" build
