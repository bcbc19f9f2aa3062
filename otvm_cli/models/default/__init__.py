"""The default model: a frozen SAM 2.1 tracker, followed by small matting networks.

Most maps have one value for each block of 4x4 pixels (8x8 in very large frames). Module attribute
names and memory keys are stored in files, and some of them call a block a "cell".
"""
