import httpx
import pytest

from ax_api.workspaces.plan import Remote, Revision
from ax_api.workspaces.refs import as_listing, ls_refs_command, pick_revision

HEADERS = {"git-protocol": "version=2", "content-type": "application/x-git-upload-pack-request"}


def ask(git, ref):
    url = f"{git.url('r', '127.0.0.1')}/git-upload-pack"
    return httpx.post(url, content=ls_refs_command(ref), headers=HEADERS, trust_env=False).content


def test_ls_refs_names_what_git_would_check_out(git):
    old = git.commit("r", {"f": "old"})
    git.git("r", "tag", "-am", "release", "v1")
    git.git("r", "branch", "é")
    git.git("r", "update-ref", "refs/pull/1/head", old)
    new = git.commit("r", {"f": "new"})
    git.git("r", "branch", "v1.1")
    for ref, revision in {
        "": Revision(new, "refs/heads/trunk"),
        "é": Revision(old, "refs/heads/é"),
        "v1": Revision(old, "refs/tags/v1"),
        "pull/1/head": Revision(old, "refs/pull/1/head"),
        old[:8]: Revision(old[:8]),
    }.items():
        assert pick_revision(Remote("u", ref), as_listing(ask(git, ref))) == revision


def test_anything_but_a_whole_list_is_refused(git):
    git.commit("r", {"f": ""})
    whole = ask(git, "")
    git.speaks_version_2 = False
    cut = [whole[:length] for length in range(len(whole))]
    for reply in (ask(git, ""), b"<html>", b"0008ERR 0000", b"-0010000", whole + b"more", *cut):
        with pytest.raises(ValueError, match=r"not a list of refs|invalid literal"):
            as_listing(reply)
