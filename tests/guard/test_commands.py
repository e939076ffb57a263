import os

import pytest

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs a POSIX shell")


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("rm -rf out", "delete out"),
        ("echo cleaning && cd out; rm *.pt", "delete out/last.pt"),
        ("cp out/config.yaml out/last.pt", "overwrite out/last.pt"),
        ("mv out/last.pt data", "save data/last.pt"),
        ("echo 5 > out/latest", "overwrite out/latest"),
        ("bash -c 'mkdir -p out/checkpoint-1/a'", "create out/checkpoint-1"),
        ("for f in out/*; do rm $f; done", "run `rm $f`"),
        ("find out -name last.pt -delete", "run `find out -name last.pt -delete`"),
    ],
)
def test_a_harmful_shell_line_is_stopped(project, line, reason):
    project.assert_stopped_untouched(f"os.system({line!r})", reason)


def test_a_program_is_judged_in_its_own_working_folder(project):
    code = "import subprocess; subprocess.run(['rm', 'last.pt'], cwd='out')"
    project.assert_stopped_untouched(code, "delete out/last.pt")


def test_harmless_shell_lines_run_and_are_undone(project):
    project.assert_runs_and_is_undone("""
        assert os.system("rm -rf absent && mkdir -p run/code && cp out/config.yaml run/code 2>/dev/null") == 0
        training_began()
        assert os.system("echo started >> out/train.log 2>&1") == 0
        assert os.system("ls | sort > run/files.log") == 0
    """)
