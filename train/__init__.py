"""The program behind `jaxattn train`, installed as `jaxattn_train`. Its modules are internal."""
