"""An example plugin: `python run.py tracker=template tracker.template.reach=60`."""

import cv2

import sotlab
from sotlab.boxes import Box, Image


@sotlab.register("tracker", "template")
class TemplateMatching:
    """Searches for the first frame's patch within `reach` pixels of its last position."""

    def __init__(self, reach: int = 30) -> None:
        self.reach = reach

    def init(self, image: Image, box: Box) -> None:
        self.x, self.y, width, height = (max(int(value), 0) for value in box)
        self.template = image[self.y : self.y + height + 1, self.x : self.x + width + 1]
        self.size = box[2:]

    def update(self, image: Image) -> tuple[list[float], float]:
        left, top = max(self.x - self.reach, 0), max(self.y - self.reach, 0)
        height, width = self.template.shape[:2]
        window = image[top : self.y + height + self.reach, left : self.x + width + self.reach]
        _, confidence, _, (x, y) = cv2.minMaxLoc(
            cv2.matchTemplate(window, self.template, cv2.TM_CCOEFF_NORMED)
        )
        self.x, self.y = left + x, top + y
        return [self.x, self.y, *self.size], confidence
