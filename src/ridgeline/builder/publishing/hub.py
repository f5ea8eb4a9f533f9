"""Publishes to the Hub, in one commit, which huggingface_hub 1.x cannot make for a kernel."""

import base64
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import CommitOperationAdd, constants, lfs

from ... import settings
from ...errors import HubError, PackageNotFoundError, SetupError
from ...hub.client import Client, Refused
from ...hub.hashing import has_oid
from ...hub.remote import HubRepo
from .release import CARD, Release

_MAIN = "main"
_BATCH = 256  # files in one question to the Hub


def _batches(items: Sequence[CommitOperationAdd]) -> Iterator[Sequence[CommitOperationAdd]]:
    return (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))


class Upload:
    def __init__(self, release: Release, pull_request: bool, private: bool) -> None:
        if settings.hub_is_offline():
            raise SetupError("HF_HUB_OFFLINE is set. To publish to a folder, pass --to")
        self._release, self._private = release, private
        self._repo_id, self._branch = release.request.repo_id, release.request.ref
        self._query = "?create_pr=1" * pull_request
        self._client = Client(None, is_patient=True)

    def _repo(self) -> HubRepo:
        return HubRepo(settings.package_cache(), self._client, self._repo_id, "kernel")

    def _route(self, verb: str, branch: str) -> str:
        return f"kernels/{self._repo_id}/{verb}/{quote(branch, safe='')}"

    def _create(self, route: str, details: Mapping[str, str], advice: str) -> bool:
        """False if someone else was first."""
        try:
            self._client.send("POST", route, json=details)
        except Refused as error:
            if error.status == HTTPStatus.CONFLICT:
                return False
            if error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                raise HubError(f"{error}. {advice}") from None
            raise
        return True

    def _create_repository(self) -> None:
        owner, name = self._repo_id.split("/")
        visibility = {"visibility": "private"} if self._private else {}  # or the owner's default
        self._create(
            "repos/create",
            {"name": name, "organization": owner, "type": "kernel", **visibility},
            "A new kernel repository needs write access, and Hugging Face's approval of its owner",
        )

    def _upload_large(self, files: Sequence[CommitOperationAdd], branch: str) -> None:
        by_hash = {file.upload_info.sha256.hex(): file for file in files}
        infos, headers = [file.upload_info for file in by_hash.values()], self._client.headers
        # Naming the branch takes write access to it, which a pull request does not need.
        ref = None if self._query else branch
        actions, errors, _ = self._client.persist(
            lambda: lfs.post_lfs_batch_info(
                infos, None, "kernel", self._repo_id, revision=ref, headers=headers
            )
        )
        for error in errors:
            raise HubError(f"the Hub refused a large file: {error['error']['message']}")
        for action in actions:
            self._client.persist(
                partial(lfs.lfs_upload, by_hash[action["oid"]], action, headers=headers)
            )

    def _additions(self, contents: Mapping[str, Path | bytes], branch: str) -> Iterator[Any]:
        """The lines of a commit. The Hub says which files go to its store for large ones."""
        for batch in _batches([CommitOperationAdd(path, file) for path, file in contents.items()]):
            samples = [
                {"path": file.path_in_repo, "size": file.upload_info.size}
                | {"sample": base64.b64encode(file.upload_info.sample).decode()}
                for file in batch
            ]
            modes = self._client.send(
                "POST",
                self._route("preupload", branch) + self._query,
                lambda reply: {file["path"]: file["uploadMode"] for file in reply["files"]},
                may_repeat=True,
                json={"files": samples},
            )
            large = [f for f in batch if modes.get(f.path_in_repo) == "lfs" and f.upload_info.size]
            if large:
                self._upload_large(large, branch)
            for file in batch:
                path, info = file.path_in_repo, file.upload_info
                if file in large:
                    stored = {"algo": "sha256", "oid": info.sha256.hex(), "size": info.size}
                    yield {"key": "lfsFile", "value": {"path": path, **stored}}
                else:
                    inline = {"content": file.b64content().decode(), "encoding": "base64"}
                    yield {"key": "file", "value": {"path": path, **inline}}

    def _commit(
        self, branch: str, parent: str, contents: Mapping[str, Path | bytes], deleted: Sequence[str]
    ) -> dict[str, str]:
        """The Hub refuses it if the branch has left `parent` meanwhile."""
        summary = f"Publish version {self._release.version}"
        header = {"summary": summary, "description": "\n".join(self._release.variants)}
        lines = [
            {"key": "header", "value": {**header, "parentCommit": parent}},
            *self._additions(contents, branch),
            *({"key": "deletedFile", "value": {"path": path}} for path in deleted),
        ]
        made: dict[str, str] = self._client.send(
            "POST",
            self._route("commit", branch) + self._query,
            lambda reply: {
                "commit": str(reply["commitOid"]),
                "url": str(reply.get("pullRequestUrl") or reply["commitUrl"]),
            },
            content="".join(json.dumps(line) + "\n" for line in lines).encode(),
            headers={"Content-Type": "application/x-ndjson"},
        )
        return made

    def _new_card(self, published: Mapping[str, str]) -> dict[str, Path | bytes]:
        card = self._release.card
        return {} if has_oid(card, published.get(CARD)) else {CARD: card}

    def _to_branch(self, parent: str | None, is_new: bool, dry_run: bool) -> dict[str, Any]:
        release, published = self._release, self._repo().hashes(parent) if parent else {}
        changes = release.changes(published)
        if is_new:  # it starts as a copy of main, whose variants are another version's
            inherited = [p for p in published if p.startswith("build/") and p not in release.files]
            changes = changes._replace(deleted=inherited, kept=[])
        contents = {
            **{path: release.files[path] for path in changes.written},
            **self._new_card(published),
        }
        url = f"{constants.ENDPOINT}/kernels/{self._repo_id}/tree/{quote(self._branch, safe='')}"
        report = {"commit": parent, "url": url, **changes._asdict(), "written": list(contents)}
        if dry_run or not parent:
            return {"status": "dry run", **report, "commit": None}
        if not (contents or changes.deleted):
            return {"status": "unchanged", **report}
        report |= self._commit(self._branch, parent, contents, changes.deleted)
        return {"status": "pull request" if self._query else "published", **report}

    def _show_card(self) -> None:
        """The Hub's page shows the card on main, which follows the newest version."""
        repo = self._repo()
        is_newest = self._branch == f"v{max(repo.versions(), default=None)}"
        main = repo.branches.get(_MAIN)
        if is_newest and main and (card := self._new_card(repo.hashes(main))):
            self._commit(_MAIN, main, card, [])

    def run(self, dry_run: bool) -> dict[str, Any]:
        try:
            branches = self._repo().branches
        except PackageNotFoundError:
            if self._query:
                raise
            if not dry_run:
                self._create_repository()
            branches = {} if dry_run else self._repo().branches
        if self._branch in branches or dry_run:
            report = self._to_branch(branches.get(self._branch), False, dry_run)
        else:
            report = self._to_new_branch()
        if not (dry_run or self._query):
            try:
                self._show_card()
            except HubError as error:
                raise HubError(
                    f"{self._release.request} is published, but its card is not on main: {error}"
                ) from error
        return report

    def _to_new_branch(self) -> dict[str, Any]:
        route = self._route("branch", self._branch)
        advice = f"Someone with write access has to create the branch {self._branch}"
        is_ours = self._create(route, {}, advice)
        try:
            branches = self._repo().branches
            # Another machine may have published its variants to it since.
            is_new = is_ours and branches[self._branch] == branches[_MAIN]
            return self._to_branch(branches[self._branch], is_new, False)
        except BaseException:
            if is_ours:  # or clients would take it for the newest version
                self._take_back(route)
            raise

    def _take_back(self, route: str) -> None:
        """Unless something has been committed to the branch after all."""
        with suppress(HubError):
            branches = self._repo().branches
            if branches.get(self._branch) == branches.get(_MAIN):
                self._client.send("DELETE", route)
