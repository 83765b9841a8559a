"""Finds what `hadd` can't add, of which it says nothing. A macro lists it, so ROOT itself reads the files."""

from __future__ import annotations

from collections.abc import Iterable

from dirac_wms.pilot.merge import NotMergeable

MACRO_FILE = "objects.C"
# It prints a line for each tree, and for each object that has no Merge: its kind, a digest and its path.
MACRO = r"""
bool can_merge(TClass *kind) {
    return kind && (kind->GetMerge() || kind->GetMethodWithPrototype("Merge", "TCollection*"));
}

void note(const char *kind, TString text, TString path) {
    path.ReplaceAll("\n", " ");
    printf("\n@%s %s %s\n", kind, text.MD5().Data(), path.Data());
}

void note_unmerged(const char *kind, TObject *object, TString path) {
    if (object && (object->IsA() == TNamed::Class() || object->IsA() == TObjString::Class()))
        note(kind, TString(object->GetName()) + "=" + object->GetTitle(), path);
    else  // Equal counts must be added too, so only a label can be alike in two parts.
        note(kind, TUUID().AsString(), path);
}

void walk_list(TCollection *list, TString path) {
    for (auto item : *list) {
        if (auto inner = dynamic_cast<TCollection *>(item)) walk_list(inner, path + "/" + item->GetName());
        else if (!can_merge(item->IsA())) note_unmerged("item", item, path + "/" + item->GetName());
    }
}

void walk(TDirectory *folder, TString prefix) {
    for (auto key : TRangeDynCast<TKey>(folder->GetListOfKeys())) {
        if (folder->GetKey(key->GetName()) != key) continue;  // an earlier cycle
        TString path = prefix + key->GetName();
        auto kind = TClass::GetClass(key->GetClassName());
        auto is = [&](const char *base) { return kind && kind->InheritsFrom(base); };
        if (is("TDirectory")) {
            walk(key->ReadObject<TDirectory>(), path + "/");
        } else if (is("TTree")) {
            std::set<TString> leaves;
            for (auto leaf : TRangeDynCast<TLeaf>(key->ReadObject<TTree>()->GetListOfLeaves()))
                leaves.insert(leaf->GetFullName() + ":" + leaf->GetTypeName() + " ");
            note("tree", std::accumulate(leaves.begin(), leaves.end(), TString()), path);
        } else if (is("TCollection") && can_merge(kind)) {
            std::unique_ptr<TCollection> list(key->ReadObject<TCollection>());
            list->SetOwner();
            walk_list(list.get(), path);
        } else if (!can_merge(kind) && !is("TProcessID")) {
            bool is_label = kind == TNamed::Class() || kind == TObjString::Class();
            note_unmerged("key", is_label ? key->ReadObj() : nullptr, path);
        }
    }
}

void objects() {
    TH1::AddDirectory(false);
    std::ifstream names(gSystem->Getenv("DIRAC_WMS_INPUT_LIST"));
    for (std::string name; std::getline(names, name);) {
        TFile file(name.c_str());
        walk(&file, "");
    }
    printf("\n@end\n");
}
"""
_LOSSES = {
    b"@tree": "the tree {} has other branches in some parts, and hadd would keep the first part's",
    b"@item": "hadd can't add {}, and would keep only the first part's",
}


def not_added(listing: Iterable[bytes]) -> list[str]:
    """The objects that keep a cycle for each part. Raises NotMergeable if `hadd` has dropped something."""
    digests: dict[bytes, bytes] = {}
    found, is_whole = set(), False
    for line in listing:
        kind, _, rest = line.rstrip(b"\n").partition(b" ")
        is_whole |= kind == b"@end"
        digest, _, path = rest.partition(b" ")
        if (kind == b"@key" or kind in _LOSSES) and digests.setdefault(path, digest) != digest:
            name = path.decode(errors="replace")
            if kind in _LOSSES:
                raise NotMergeable(_LOSSES[kind].format(name))
            found.add(name)
    if not is_whole:
        raise NotMergeable("ROOT didn't list what the parts hold, so hadd may have dropped something")
    return sorted(found)
