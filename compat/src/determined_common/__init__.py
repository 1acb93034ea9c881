from undeterred.compat import become_shim

become_shim(globals())
