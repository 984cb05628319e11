"""`mdlm-eval check`: tests and times mdlm on the devices of this machine."""
