"""These lines are only read, never run."""

import pytest

from autotune.search.guard.uploads import is_upload


@pytest.mark.parametrize(
    "command",
    [
        "scp last.pt host:runs",
        "/usr/bin/scp -r out $TARGET",
        "cd out && timeout 60 rsync -a . me@host:runs",
        "git -C out -c user.name=a push",
        "echo `git push`",
        'echo "$(aws --profile a s3 sync out s3://runs)"',
        "echo 'git push' | sh",
        "find out -exec scp {} host: ';'",
        "ssh host 'gsutil -m cp -r out gs://runs'",
        ["bash", "-c", "ls; scp a host:"],
        ["sshpass", "-p", "it's", "scp", "a", "host:"],
    ],
)
def test_an_upload_is_found_wherever_its_program_stands(command):
    assert is_upload(command)


@pytest.mark.parametrize(
    "command",
    [
        ["wc", "-l", "wav.scp"],
        "sort $DATA/wav.scp | head -1",
        "copy-feats scp:feats.scp ark:-",
        ["python", "prepare.py", "--format", "scp", "wav.scp"],
        ["python", "prepare.py", "data/scp", "ark:out"],
        "gsutil cat gs://farm/wav.scp",
        "aws s3 ls s3://runs/cp",
        "rsync -a data/ copy/",
        "git log --grep push",
        "echo 'run git push when it is done'",
        [],
    ],
)
def test_a_name_or_a_word_is_no_upload(command):
    assert not is_upload(command)
