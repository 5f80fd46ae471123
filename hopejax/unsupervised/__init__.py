"""The HOPE model of Zhang, Jiang and Dai (2015), which learns features without labels."""
