"""Stops a deploy if a later plan would do something that the reviewed one didn't show.

`up` must plan a stack again once those before it are applied, and the world may have changed since it asked.
"""

from stacks.cloud.errors import CloudError
from tunestack.terraform import Plan, ResourceChange

# What starts a run, or a bill by the hour.
STARTS = ("helm_release.run_", "google_container_", "google_filestore_instance.")


def require_reviewed(reviewed: Plan, fresh: Plan, *, again: bool = False) -> None:
    """Raises if `fresh` goes beyond `reviewed`. `again` allows for what our own try left half made."""
    shown = {change.address: change.action for change in reviewed.changes}

    def allowed(change: ResourceChange) -> bool:
        was = shown.get(change.address)
        if change.type == "terraform_data":  # a step, or the record of a release that is judged itself
            return True
        if was in (change.action, "replace") or (again and (was, change.action) == ("create", "replace")):
            return True
        starts = change.action == "create" and change.address.startswith(STARTS)
        # GKE makes new nodes for most updates of a pool.
        return not (change.destroys or starts or (change.type == "google_container_node_pool" and not was))

    if surprises := [
        f"  {change.action} {change.address}" for change in fresh.changes if not allowed(change)
    ]:
        head = "stopped, because the plan has changed since the review; run `up` again to review this:"
        raise CloudError("\n".join([head, *surprises]))
