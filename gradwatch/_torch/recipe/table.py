"""The checks of the recipe that follow every step. Those of the objective are in the table of `checks`."""

from gradwatch._torch.followers import Follower
from gradwatch._torch.recipe.data import Data
from gradwatch._torch.recipe.loss import Losses
from gradwatch._torch.recipe.modes import Modes
from gradwatch._torch.recipe.resume import Resume
from gradwatch._torch.recipe.schedule import Schedules

RECIPE: list[type[Follower]] = [Resume, Schedules, Data, Modes, Losses]
