"""Whose code may run."""

from ..errors import TrustError
from .store import StoredRepo


def check_trust(
    repo: StoredRepo,
    trust: bool | frozenset[str],
    needed_by: object = None,
    was_trusted: bool = False,
) -> None:
    """Offline, what counts is the Hub's last answer: to us, or else as a lock bears witness."""
    if trust is True or repo.repo_id.lower() in (trust or ()):
        return
    if answer := repo.is_from_trusted_publisher():
        return
    if answer is None and was_trusted and repo.is_anothers:
        return
    subject = f"{repo.repo_id}, which {needed_by} depends on," if needed_by else repo.repo_id
    finding = "is not from a trusted publisher"
    if answer is None:
        finding = (
            "is not known to be from a trusted publisher, as the Hub was never heard to say so"
            + ". One load with the Hub in reach asks it" * repo.is_anothers
        )
    raise TrustError(
        f'{subject} {finding}. To let its code run, pass trust_remote_code=["{repo.repo_id}"] '
        f"(on the command line, --trust {repo.repo_id})"
    )
