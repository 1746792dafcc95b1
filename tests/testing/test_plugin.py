"""The plugin in a project of its own."""


def test_parametrised_tests_get_their_own_goldens_under_xdist(pytester):
    pytester.makepyfile(
        test_theirs="""
        import jax, pytest

        @pytest.mark.parametrize("label", ["a.b", "a::b", "A", "a", "x" * 300])
        def test_each(numerics, label):
            numerics.check(label)
            numerics.check(len(label))
            numerics.check(jax.device_count(), name="devices")

        class TestTwin:
            def test_each(self, numerics):
                numerics.check(1)
        """
    )
    pytester.runpytest_subprocess("-n2", "--numerics-update", "--numerics-devices=3").assert_outcomes(
        passed=6
    )
    assert len({path.name.lower() for path in pytester.path.glob("goldens/test_theirs/*.npz")}) == 16
    pytester.makeini("[pytest]\nnumerics_devices = 2")
    changed = pytester.runpytest_subprocess()
    changed.assert_outcomes(failed=5, passed=1)
    changed.stdout.fnmatch_lines(["*2 against 3*"])


def test_jax_is_not_imported_until_the_fixture_is_used(pytester):
    pytester.makepyfile(
        """
        import sys

        def test_light():
            assert "jaxrl_sentinel.testing.plugin" in sys.modules and "jax" not in sys.modules
        """
    )
    pytester.runpytest_subprocess("--numerics-devices=2").assert_outcomes(passed=1)
