"""Names for the files of `--roi`. Shared outputs contain them, so they must identify no patient."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from kinfit.errors import KinfitError
from kinfit.io.paths import get_stem, split_segment_selector
from kinfit.options.memory_input import MemoryInput

_DEFAULT_NAME = "roi"
_WORD = re.compile(r"[^\W_]+")
_MIN_IDENTIFIER_DIGIT_COUNT = 4  # A shorter number is usually a lesion's.
# Words that describe a region even if a directory has them too, as in liver_trial/liver.nii.gz.
_REGION_WORDS = frozenset(
    re.findall(
        r"\w+",
        """
        roi rois voi mask masks label labels seg segmentation region regions atlas contour dce
        tumor tumour lesion lesions core rim edema oedema necrosis enhancing cyst node metastasis
        gtv ctv ptv sarcoma glioma gbm meningioma cancer target normal reference tissue whole
        left right upper lower inner outer anterior posterior central peripheral zone pz tz
        brain white grey gray matter wm gm nawm wmh csf cortex thalamus hippocampus cerebellum
        muscle fat bone marrow breast liver kidney spleen pancreas prostate lung heart myocardium
        cervix uterus rectum bladder head neck artery aorta vein sinus vessel blood body
        gtvp gtvn solid cystic necrotic mass nodule lymph skin thigh limb pelvis spine bowel parotid
        tongue placenta ovary medulla caudate putamen pallidum amygdala brainstem ventricle stroke
        infarct frontal parietal temporal occipital contralateral healthy
        """,
    )
)


def name_roi_files(paths: Sequence[Path], names: Sequence[str], source: Path) -> dict[Path, str]:
    """Return a name for each of `paths`: that in `names`, or else one from its stem.

    Patients' names and identifiers are in paths, so a stem loses every word that is also in the
    path of `source` or of the mask's directory, and every proper name or long number that is not
    needed to tell the files apart. Equal stems are prefixed with their directory.
    Paths that select segments of one file have the same name.
    """
    if names:
        validate_roi_names(paths, names)
        return dict(zip(paths, names, strict=True))
    file_by_path = {path: split_segment_selector(path)[0] for path in paths}
    files = list(dict.fromkeys(file_by_path.values()))
    stem_counts = Counter(map(get_stem, files))
    source_text = str(source.absolute())
    stems = []
    for file in files:
        stem, directory = get_stem(file), file.absolute().parent
        if stem_counts[stem] > 1 and not isinstance(file, MemoryInput):
            stem, directory = f"{directory.name}_{stem}", directory.parent
        stems.append(_remove_words(stem, f"{source_text} {directory}"))
    name_by_file: dict[Path, str] = {}
    for file, stem in zip(files, _remove_identifiers(stems), strict=True):
        name = unique_name = stem or _DEFAULT_NAME
        suffix = 1
        while unique_name in name_by_file.values():
            suffix += 1
            unique_name = f"{name}-{suffix}"
        name_by_file[file] = unique_name
    return {path: name_by_file[file] for path, file in file_by_path.items()}


def validate_roi_names(paths: Sequence[Path], names: Sequence[str]) -> None:
    """Raise KinfitError unless `names` is empty, or has a distinct name for each of `paths`."""
    if names and not len(paths) == len(set(paths)) == len(names) == len(set(names)):
        raise KinfitError(
            f"There are {len(set(paths))} --roi files and {len(set(names))} distinct --roi-name "
            "values; give one name for each file, in the same order."
        )


def _remove_identifiers(stems: Sequence[str]) -> list[str]:
    """Remove the identifiers of each stem; stems that would be equal lose only the common ones."""
    identifiers = [set(filter(_is_identifier, _WORD.findall(stem))) for stem in stems]
    keys = [
        _remove_words(stem, " ".join(words)) for stem, words in zip(stems, identifiers, strict=True)
    ]
    common_identifiers: dict[str, set[str]] = {}
    for key, words in zip(keys, identifiers, strict=True):
        common_identifiers[key] = common_identifiers.get(key, words) & words
    return [
        _remove_words(stem, " ".join(common_identifiers[key]))
        for stem, key in zip(stems, keys, strict=True)
    ]


def _is_identifier(word: str) -> bool:
    """Return whether `word` has a long number, or is capitalised and describes no region."""
    if sum(map(str.isdigit, word)) >= _MIN_IDENTIFIER_DIGIT_COUNT:
        return True
    parts = re.split(r"\d+|(?<=[a-z])(?=[A-Z])", word)  # TumourCore2 has two words.
    return word[0].isupper() and any(
        len(part) > 1 and part.casefold() not in _REGION_WORDS for part in parts
    )


def _remove_words(name: str, text: str) -> str:
    removed_words = set(_WORD.findall(text.casefold())) - _REGION_WORDS
    kept_parts, is_removed = [], False
    for separator, word in re.findall(r"([\W_]*)([^\W_]*)", name):
        is_short = len(word) < (_MIN_IDENTIFIER_DIGIT_COUNT if word.isdigit() else 2)
        # A short word goes only with the preceding one, as in sub-01.
        is_removed = word.casefold() in removed_words and (is_removed or not is_short)
        if not is_removed:
            kept_parts.append(separator + word)
    kept_name = "".join(kept_parts)
    return name if kept_name == name else kept_name.strip("-_.^, ")
