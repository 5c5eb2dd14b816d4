"""The publications that methods paragraphs cite."""

TOFTS, FLUCKIGER, MURASE = "Tofts et al., 1999", "Fluckiger et al., 2009", "Murase, 2004"
REPEATABILITY, AGREEMENT = "Bland and Altman, 1996", "Bland and Altman, 1999"
AHMED = "Ahmed and Levesque, 2020"
AIF_CITATIONS = {
    "georgiou": "Georgiou et al., 2019",
    "heye": "Heye et al., 2016",
    "parker": "Parker et al., 2006",
    "weinmann": "Weinmann et al., 1984",
}
SOURBRON, ST_LAWRENCE = "Sourbron and Buckley, 2013", "St Lawrence and Lee, 1998"
PATLAK, YANKEELOV = "Patlak et al., 1983", "Yankeelov et al., 2003"
# By the title under which a model was published.
MODEL_CITATIONS = {
    "adiabatic tissue homogeneity (AATH)": ST_LAWRENCE,
    "compartmental uptake": SOURBRON,
    "extended Tofts": SOURBRON,
    "Patlak": PATLAK,
    "shutter-speed": YANKEELOV,
    "Tofts": TOFTS,
    "two-compartment exchange": SOURBRON,
}

REFERENCES = {
    AHMED: (
        "Ahmed Z, Levesque IR. Pharmacokinetic modeling of dynamic contrast-enhanced MRI using a "
        "reference region and input function tail. Magn Reson Med 2020;83:286-298."
    ),
    REPEATABILITY: (
        "Bland JM, Altman DG. Statistics notes: measurement error. BMJ 1996;313:744. "
        "doi:10.1136/bmj.313.7059.744."
    ),
    AGREEMENT: (
        "Bland JM, Altman DG. Measuring agreement in method comparison studies. "
        "Stat Methods Med Res 1999;8:135-160."
    ),
    FLUCKIGER: (
        "Fluckiger JU, Schabel MC, DiBella EVR. Model-based blind estimation of kinetic parameters "
        "in DCE-MRI. Magn Reson Med 2009;62:1477-1486. doi:10.1002/mrm.22101."
    ),
    AIF_CITATIONS["georgiou"]: (
        "Georgiou L, et al. A functional form for a representative individual arterial input "
        "function measured from a population using high temporal resolution DCE MRI. "
        "Magn Reson Med 2019;81:1955-1963. doi:10.1002/mrm.27524."
    ),
    AIF_CITATIONS["heye"]: (
        "Heye AK, et al. Tracer kinetic modelling for DCE-MRI quantification of subtle blood-brain "
        "barrier permeability. NeuroImage 2016;125:446-455. doi:10.1016/j.neuroimage.2015.10.018."
    ),
    MURASE: (
        "Murase K. Efficient method for calculating kinetic parameters using T1-weighted dynamic "
        "contrast-enhanced magnetic resonance imaging. Magn Reson Med 2004;51:858-862. "
        "doi:10.1002/mrm.20022."
    ),
    AIF_CITATIONS["parker"]: (
        "Parker GJM, et al. Experimentally-derived functional form for a population-averaged "
        "high-temporal-resolution arterial input function for dynamic contrast-enhanced MRI. "
        "Magn Reson Med 2006;56:993-1000. doi:10.1002/mrm.21066."
    ),
    PATLAK: (
        "Patlak CS, Blasberg RG, Fenstermacher JD. Graphical evaluation of blood-to-brain transfer "
        "constants from multiple-time uptake data. J Cereb Blood Flow Metab 1983;3:1-7."
    ),
    SOURBRON: (
        "Sourbron SP, Buckley DL. Classic models for dynamic contrast-enhanced MRI. "
        "NMR Biomed 2013;26:1004-1027. doi:10.1002/nbm.2940."
    ),
    ST_LAWRENCE: (
        "St Lawrence KS, Lee TY. An adiabatic approximation to the tissue homogeneity model for "
        "water exchange in the brain: I. Theoretical derivation. J Cereb Blood Flow Metab "
        "1998;18:1365-1377. doi:10.1097/00004647-199812000-00011."
    ),
    TOFTS: (
        "Tofts PS, et al. Estimating kinetic parameters from dynamic contrast-enhanced T1-weighted "
        "MRI of a diffusable tracer: standardized quantities and symbols. "
        "J Magn Reson Imaging 1999;10:223-232."
    ),
    AIF_CITATIONS["weinmann"]: (
        "Weinmann HJ, Laniado M, Mützel W. Pharmacokinetics of GdDTPA/dimeglumine after "
        "intravenous injection into healthy volunteers. Physiol Chem Phys Med NMR 1984;16:167-172."
    ),
    YANKEELOV: (
        "Yankeelov TE, Rooney WD, Li X, Springer CS. Variation of the relaxographic shutter-speed "
        "for transcytolemmal water exchange affects the CR bolus-tracking curve shape. "
        "Magn Reson Med 2003;50:1151-1169."
    ),
}


def cite(sentence: str, *citations: str | None) -> str:
    """Insert the distinct `citations`, if any, before the full stop of `sentence`."""
    text = "; ".join(dict.fromkeys(filter(None, citations)))
    return f"{sentence.removesuffix('.')} ({text})." if text else sentence


def list_references(text: str) -> list[str]:
    """Return the reference of every citation in `text`, alphabetically."""
    return [reference for citation, reference in REFERENCES.items() if citation in text]
