"""Defines the error for a failure of Google Cloud, the cluster or Terraform."""

DISABLED = "SERVICE_DISABLED"  # Google's reason for a 403 from an API that is off


class CloudError(RuntimeError):
    """A failure of Google Cloud, the cluster or Terraform. It is shown without a traceback, and exits 1."""

    def __init__(self, message: str, status: int | None = None, reason: str | None = None) -> None:
        super().__init__(message)
        self.status, self.reason = status, reason
        """The HTTP status of Google's answer, if there was one, and a word such as SERVICE_DISABLED."""
