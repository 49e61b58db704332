"""Holds everything that runs in a pod: the launcher, the trainer and the supervisor. All of it is private."""

# Raise it when a manifest tells the pod something new: a key of the recipe, a variable, or an option of the
# launcher. A pinned image with a lower number is refused, since it could ignore what it doesn't know.
PROTOCOL = 4
