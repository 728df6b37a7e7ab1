"""The files that distributions keep outside /usr for their programs, and that hold no passwords.

Servers, package sources and anything that names a proxy or a registry are left out: pip.conf, npmrc, wgetrc,
gemrc, php.ini, odbc.ini, /etc/apt, /etc/ssh, and the policies of browsers.
"""

from __future__ import annotations

from .parts import Parts, find_parts

_IN_ETC = {
    "browsers": "chromium.d chromium/master_preferences chromium-browser/default firefox-esr firefox/pref "
    "firefox/syspref.js lynx/lynx.lss w3m/mailcap",
    "documents": "libreoffice texmf ghostscript groff xml sgml asciidoc enscript.cfg a2ps.cfg a2ps-site.cfg "
    "libpaper.d paperspecs highlight xpdf tidy.conf fop.conf.d manpath.config man_db.conf",
    "media": "GraphicsMagick* gimp timidity openal vulkan glvnd OpenCL/vendors",
    "build tools": "maven groovy ant.conf ld-musl-* ld.so.conf ld.so.conf.d gdb gprofng.rc dpkg rpm/macros*",
    "languages": "php/*/mods-available php/*/cli/conf.d mono octave.conf ocamlfind.conf "
    "ocamlfind.conf.d fpc.cfg fpc-* sbclrc tcltk emacs ldc2.conf",
    "utilities": "magic magic.mime inputrc vim nanorc locale.alias mke2fs.conf xattr.conf gnutls/config "
    "postgresql-common/user_clusters lsb-release",
}
_PUBLIC = {
    "/etc": [name for names in _IN_ETC.values() for name in names.split()],
    "/var/lib": [
        "texmf",
        "ghostscript",
        "libreoffice",
        "xml-core",
        "sgml-base",
        "gems",
        "ghc",
        "aspell",
        "dpkg",
    ],
    "/var/cache": ["fontconfig"],  # or each call would scan every font
    "/usr": ["games", "*-linux-gnu", "*-linux-gnueabihf", "*-w64-mingw32"],  # cross-compilers' libraries
    "/opt": ["google/chrome", "microsoft/msedge"],
}
_PRIVATE = {
    "/etc": [
        "maven/settings*",  # with its backups, and the master password
        "php/*/mods-available/*",
        "php/*/cli/conf.d/*",
        "libreoffice/registry/*ldap.xcd",
        "firefox-esr/policies*",
    ]
}


def find_program_files(root: str = "") -> list[Parts]:
    return [find_parts(root + folder, public, _PRIVATE.get(folder, ())) for folder, public in _PUBLIC.items()]
