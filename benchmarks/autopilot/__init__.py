"""Does the autopilot save runs, and leave healthy ones alone?"""
