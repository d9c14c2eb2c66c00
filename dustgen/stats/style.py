"""The look of figures, which is defined in `dustgen.maps.style`."""

from dustgen.maps.style import BLACK, BLUE, GREY, ORANGE, panels, plain

__all__ = ["BLACK", "BLUE", "GREY", "ORANGE", "panels", "plain"]
