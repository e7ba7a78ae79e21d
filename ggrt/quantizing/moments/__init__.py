"""Collect the second moments of each matrix's input, a block at a time, and round the matrices with them.

The whole text goes through one block before the next is loaded, and the states between the two wait on disk.
So the text passes through the model once, and only one block's weights and moments are ever in memory.
"""
