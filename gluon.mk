# The Gluon tests, on each MXNet release that has a wrong gradient of its own. The Makefile includes this.
# They fail where a release cannot be installed. ALLOW_MISSING_MXNET=1 leaves out those that have no wheel here.

MXNET_RELEASES := mxnet-1.9.1 mxnet-1.6.0 mxnet-mkl-1.6.0
# .venv-mxnet-mkl-1.6.0 holds mxnet-mkl==1.6.0.
mxnet_version = $(lastword $(subst -, ,$(1)))
mxnet_requirement = $(patsubst %-$(call mxnet_version,$(1)),%,$(1))==$(call mxnet_version,$(1))

# The last release runs everything. The two builds of 1.6.0 share the tests that can depend on the release.
ANY_RELEASE := checks/test_gluon_spike checks/test_gluon_window checks/test_gluon_wiring test_gluon_devices \
	test_gluon_drawn_loops test_gluon_make_venv
OLD_RELEASE := $(ANY_RELEASE:%=--ignore=tests/gluon/%.py)
test-on-mxnet-1.6.0: SELECTION = $(if $(ALL),,--half=1 $(OLD_RELEASE))
test-on-mxnet-mkl-1.6.0: SELECTION = $(if $(ALL),,--half=2 $(OLD_RELEASE))

.PHONY: test-gluon demo-gluon $(MXNET_RELEASES:%=venv-%) $(MXNET_RELEASES:%=test-on-%)

# The installs take turns, since each writes gradwatch.egg-info. The tests run side by side.
test-gluon:
	@$(MAKE) --no-print-directory -f $(firstword $(MAKEFILE_LIST)) -k -j1 $(MXNET_RELEASES:%=venv-%)
	@$(MAKE) --no-print-directory -f $(firstword $(MAKEFILE_LIST)) -k -j3 $(MXNET_RELEASES:%=test-on-%)

$(MXNET_RELEASES:%=venv-%): venv-%:
	@$(PYTHON) tests/gluon/make_venv.py .venv-$* $(call mxnet_requirement,$*)

$(MXNET_RELEASES:%=test-on-%): test-on-%: venv-%
	@test ! -f .venv-$*/ready || { \
		OMP_NUM_THREADS=1 .venv-$*/bin/python -m pytest -q -p no:cacheprovider --disable-warnings $(SELECTION) tests/gluon \
			> .venv-$*/tests.log 2>&1; \
		status=$$?; printf '== %s\n%s\n' $* "$$(cat .venv-$*/tests.log)"; exit $$status; }

demo-gluon: venv-mxnet-1.9.1
	@test ! -f .venv-mxnet-1.9.1/ready || { \
		.venv-mxnet-1.9.1/bin/python -m pip install -q scikit-learn "numpy<1.24" && \
		.venv-mxnet-1.9.1/bin/python examples/gluon_digits.py; }
