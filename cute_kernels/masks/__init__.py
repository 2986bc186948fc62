"""How the kernels learn what a mask hides.

The scores are cut into cells of 64 queries by 64 keys. `pack` sorts the cells of a mask tensor into a table, and keeps
a bit for each score of a mixed cell; a prepared mask comes with both. `list_tiles` makes lists of one kernel's tiles
from the table. An attention kernel walks its list, and in mixed tiles applies the bits, or the values of a floating
mask.
"""
