"""`make demo` and `make test` install in either order."""

from scripts import install


def test_an_installed_torch_does_not_pass_for_an_index_that_is_out_of_reach(monkeypatch):
    def run(step, *command, **_):
        """As uv behaves there: only a dry run that finds nothing to fetch succeeds with torch's own index."""
        needs_index = "--torch-backend" in command
        return not needs_index or ("--dry-run" in command and "--reinstall" not in command)

    monkeypatch.delenv("GPU", raising=False)
    monkeypatch.setattr(install, "run", run)
    assert install.install(["dev"])
