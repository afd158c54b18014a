"""What an agent sees: the devices' state alone, or with the whole graph, flat or as PyG data."""

from typing import Any

import numpy as np

from workbench.core.extras import require
from workbench.placement.env.episodes import Episodes

require("gymnasium", "placement")
from gymnasium import spaces  # noqa: E402
from gymnasium.vector.utils import batch_space  # noqa: E402


class Local:
    """Each kind of observation has a `space` for one episode, and one for all of them."""

    def __init__(self, episodes: Episodes) -> None:
        self.episodes = episodes

    def spaces(self) -> tuple[Any, Any]:
        single = spaces.Box(0, 1, self.of_all().shape[1:], np.float32)
        return single, batch_space(single, len(self.episodes.over))

    def of_all(self) -> Any:
        return self.episodes.now.state.copy()

    def of_each(self) -> Any:
        return self.of_all()


class Flat(Local):
    def __init__(self, episodes: Episodes) -> None:
        super().__init__(episodes)
        features, count = episodes.course.features, len(episodes.over)
        self._rows = np.zeros((count, episodes.state_width + len(features) * episodes.node_width), np.float32)
        self._nodes = self._rows[:, episodes.state_width :].reshape(count, len(features), -1)
        self._nodes[:, :, : features.shape[1]] = features

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.episodes,)  # in a copy, `_nodes` would be no view of `_rows`

    def of_all(self) -> Any:
        self._rows[:, : self.episodes.state_width] = self.episodes.now.state
        self.episodes.write_nodes(self._nodes)
        return self._rows.copy()
