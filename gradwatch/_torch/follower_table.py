"""The followers of a watched run, in the order of their calls."""

from gradwatch._torch.followers import Follower

FOLLOWERS: list[type[Follower]] = []
