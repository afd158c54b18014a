"""A design of one's own for the translation study. From the checkout's root:

workbench run translation -p rivals examples/translation_rival.py:NextPage
"""

from workbench import translation


class NextPage(translation.Design):
    """On a miss, walk for the next page too, and count how many of those walks were of use."""

    papers = ("least-TLB", "IDYLL")

    def start(self, machine: translation.Machine) -> None:
        self.unused: set[tuple[int, int, int]] = set()

    def miss(self, event: translation.Event) -> None:
        self.walk(event.page + 1)

    def fill(self, event: translation.Event) -> None:
        if not event.demanded:
            self.unused.add(event.key)
            self.count("prefetched")

    def lookup(self, event: translation.Event) -> None:
        if event.key in self.unused:
            self.unused.remove(event.key)
            self.count("used" if event.mapping else "lost before use")
