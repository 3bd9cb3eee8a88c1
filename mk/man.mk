# make man        write the manual into build/PROFILE/share/man

.PHONY: man install-man test-man

CARGO_TARGETS += $(if $(filter --workspace,$(CARGO_TARGETS)),,-p weft-man)
$(BUILT)/weft-man: cargo-build ;

# An empty path loads the plug-ins that were built here, which have settings too, and no others.
man: all $(BUILT)/weft-man
	rm -rf $(STAGE)/share/man
	FI_PROVIDER_PATH= $(STAGE)/bin/fi_info --env --json >$(STAGE)/settings.json
	$(BUILT)/weft-man $(STAGE)/include $(STAGE)/settings.json $(STAGE)/share/man

install: install-man
install-man: man
	for section in man1 man3 man7; do \
		install -Dm644 -t "$(DESTDIR)$(PREFIX)/share/man/$$section" $(STAGE)/share/man/$$section/* || exit; \
	done

TEST_PACKAGES += groff-base
TEST_TARGETS += test-man
test-man: man
	cd $(STAGE)/share/man && ! for page in man?/*; do groff -man -Tutf8 -Kutf8 -ww -z $$page; done 2>&1 | grep .
