"""Installs plug-ins for a test, without pip."""


def install_plug_ins(site, package, *, readers=None, writers=None):
    """Declare entry points in the folder `site`. Each mapping goes from a name to `module:Class`."""
    record = site / f"{package}-1.0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    lines = []
    for group, entries in (("weightcast.readers", readers), ("weightcast.writers", writers)):
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in (entries or {}).items())]
    (record / "entry_points.txt").write_text("\n".join(lines) + "\n")
    return site
