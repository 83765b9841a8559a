"""Makes Z bosons with Pythia, and writes them as ROOT, CSV and JSON.

generate.py SEED FIRST COUNT [SEED FIRST COUNT ...]
"""

import csv
import json
import sys
from array import array

import pythia8mc
import ROOT


def bosons(seed, first, count):
    pythia = pythia8mc.Pythia("", False)
    settings = [
        "Beams:eCM = 13600",
        "WeakSingleBoson:ffbar2gmZ = on",
        "PhaseSpace:mHatMin = 60",
        "Print:quiet = on",
    ]
    settings += [
        "PartonLevel:MPI = off",
        "HadronLevel:all = off",
        "Random:setSeed = on",
        f"Random:seed = {seed}",
    ]
    if not (all(map(pythia.readString, settings)) and pythia.init()):
        sys.exit("Pythia didn't start")
    for event in range(first, first + count):
        while not pythia.next():
            pass
        boson = [particle for particle in pythia.event if particle.id() == 23][-1]
        yield {"event": event, "mass": boson.m(), "pt": boson.pT()}


def main(numbers):
    events = [event for n in range(0, len(numbers), 3) for event in bosons(*numbers[n : n + 3])]
    with open("z.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, list(events[0]))
        writer.writeheader()
        writer.writerows(events)
    with open("z.json", "w") as file:
        json.dump(events, file, indent=1)
    with ROOT.TFile("z.root", "RECREATE") as file:
        tree, mass = ROOT.TTree("z", "Z bosons"), ROOT.TH1D("mass", "Mass", 60, 60, 120)
        row = {name: array("d", [0]) for name in events[0]}
        for name, cell in row.items():
            tree.Branch(name, cell, f"{name}/D")
        for event in events:
            for name, cell in row.items():
                cell[0] = event[name]
            tree.Fill()
            mass.Fill(event["mass"])
        file.Write()


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])))
