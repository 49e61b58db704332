"""Defines the `network` block, which names an existing VPC to use in place of a new one."""

from trainer.spec import Section


class ExistingNetwork(Section):
    """The `network` block: an existing VPC to use in place of a new one."""

    name: str
    """The VPC's name."""
    subnet: str
    """A subnet of it in the environment's region, for the nodes."""
    pods_range: str
    """The name of the subnet's secondary range for pods."""
    services_range: str | None = None
    """The name of its secondary range for Services. Omitted: a range that GKE manages."""
    project: str | None = None
    """The host project of a Shared VPC. Omitted: the environment's own."""

    def is_shared(self, own_project: str | None) -> bool:
        return self.project not in (None, own_project)

    def path(self, own_project: str) -> str:
        return f"projects/{self.project or own_project}/global/networks/{self.name}"

    def subnet_path(self, own_project: str, region: str) -> str:
        return f"projects/{self.project or own_project}/regions/{region}/subnetworks/{self.subnet}"
