"""Resolve an input path to the files of a study, without reading any image."""

from dataclasses import dataclass
from pathlib import Path

from kinfit.errors import KinfitError
from kinfit.io import bids
from kinfit.io.atomic_output import list_result_files
from kinfit.io.formats import find_directory_images, find_format, get_formats, get_image_formats
from kinfit.io.formats.base import ImageFormat
from kinfit.io.metadata.frame_times import MIN_FRAME_COUNT
from kinfit.io.paths import (
    find_entries,
    get_stem,
    is_nifti,
    require_file,
    select_single_path,
    split_segment_selector,
)
from kinfit.options import AcquisitionOptions, format_flag
from kinfit.options.memory_input import MemoryInput

_AUXILIARY_STEMS = ("t1", "b1", "mask")
# Stored in fit.json as the source of a setting.
_STUDY_DIRECTORY_SOURCE = "study folder"


@dataclass(frozen=True)
class AuxiliaryImage:
    """The files of a T1, VFA, B1 or mask input, and the provenance to record for them."""

    paths: tuple[Path, ...]
    source: str


@dataclass(frozen=True, kw_only=True)
class StudyFiles:
    """The files of one study.

    Attributes
    ----------
    source : Path
        The input path.
    format : ImageFormat
        The format of the dynamic series.
    series : tuple of Path
        The files of the dynamic series.
    sidecars : tuple of Path
        JSON sidecars of the series; later ones override earlier ones.
    auxiliary_images : dict of str to AuxiliaryImage
        Those of ``t1``, ``vfa``, ``b1`` and ``mask`` that are files.
    """

    source: Path
    format: ImageFormat
    series: tuple[Path, ...]
    sidecars: tuple[Path, ...]
    auxiliary_images: dict[str, AuxiliaryImage]


def find_study_files(source: Path, options: AcquisitionOptions) -> StudyFiles:
    """Resolve `source`, a file, study directory or BIDS directory, to the files of one study."""
    options.validate_t1_options()
    if isinstance(source, MemoryInput):
        from kinfit.io.formats.nifti.memory import get_series_format

        return StudyFiles(
            source=source,
            format=get_series_format(source),
            series=(source,),
            sidecars=(),
            auxiliary_images=_find_auxiliary_images(source, None, options),
        )
    series_path = _find_series_path(source) if source.is_dir() else source
    if options.vfa is not None and series_path.resolve().is_relative_to(options.vfa.resolve()):
        raise KinfitError(
            f"--vfa {options.vfa} contains the series too; omit --vfa to search the "
            "examination, or pass a directory with only the flip angle images."
        )
    if series_path.is_dir():
        image_format, series = _find_series_in_directory(series_path, options)
    else:
        image_format, series = _require_format(series_path), [series_path]

    study_directory = None
    if image_format.is_image and get_stem(series_path).lower() == "dce":
        study_directory = series_path.parent
    elif series_path.is_dir():
        study_directory = series_path
    if study_directory is None:
        sidecars = image_format.list_sidecars(series_path)
    else:
        sidecars = find_entries(study_directory, "dce.json")
    return StudyFiles(
        source=source,
        format=image_format,
        series=tuple(series),
        sidecars=tuple(sidecars),
        auxiliary_images=_find_auxiliary_images(series_path, study_directory, options),
    )


def find_nifti_series(source: Path) -> Path | None:
    """Return the series of `source`, a file or a directory, if that is a single NIfTI file."""
    path = _find_series_path(source) if source.is_dir() else source
    return path if is_nifti(path) else None


def list_input_files(source: Path, options: AcquisitionOptions) -> list[Path]:
    """List every file that the study and the paths in `options` refer to, without duplicates."""
    study_files = find_study_files(source, options)
    files = [*study_files.series, *study_files.sidecars]
    files += study_files.format.list_dependencies(study_files.series)
    paths = options.list_paths()
    paths += [path for image in study_files.auxiliary_images.values() for path in image.paths]
    for path, _ in map(split_segment_selector, paths):
        for file in find_directory_images(path)[1] if path.is_dir() else [path]:
            files.append(file)
            if image_format := _find_format_by_suffix(file):
                files += image_format.list_sidecars(file) + image_format.list_dependencies([file])
    return list(dict.fromkeys(files))


def _find_format_by_suffix(path: Path) -> ImageFormat | None:
    formats = (candidate for candidate in get_image_formats() if candidate.suffixes)
    return next((candidate for candidate in formats if candidate.matches(path)), None)


def _find_image_by_stem(directory: Path, stem: str) -> Path | None:
    suffixes = (suffix for candidate in get_image_formats() for suffix in candidate.suffixes)
    return select_single_path(
        find_entries(directory, *(stem + suffix for suffix in suffixes)),
        f"{stem} images in {directory}",
        "remove the one that is out of date",
    )


def _find_series_path(directory: Path) -> Path:
    """Return the series in a study or BIDS directory, or `directory` if it holds the frames."""
    is_bids_datatype = directory.absolute().name.lower() in ("dce", "perf")
    bids_root = directory.absolute().parent if is_bids_datatype else directory
    series = _find_image_by_stem(directory, "dce") or select_single_path(
        [path for _, _, path in bids.find_bids_series(bids_root)],
        f"DCE series under {directory}",
        "pass the path of one, or run them all with kinfit batch",
    )
    candidates = find_entries(directory, "dce", "curves.csv", "curves.xlsx")
    return series or next(iter(candidates), directory)


def _require_format(path: Path) -> ImageFormat:
    require_file(path)
    image_format = find_format(path)
    if image_format is None:
        *descriptions, last_description = (candidate.description for candidate in get_formats())
        raise KinfitError(
            f"{path} is not {', '.join(descriptions)} or {last_description}; convert it to one "
            "of them."
        )
    return image_format


def _find_series_in_directory(
    directory: Path, options: AcquisitionOptions
) -> tuple[ImageFormat, list[Path]]:
    """Find a series that is stored as many files, ignoring auxiliary inputs and results."""
    entries = list(directory.iterdir())
    auxiliary = [
        path for path in entries if get_stem(path).lower() in _AUXILIARY_STEMS and path.is_file()
    ]
    excluded = {
        split_segment_selector(path)[0].resolve()
        for path in (*options.list_paths(), *list_result_files(directory), *auxiliary)
    }
    excluded |= {path.resolve() for path in find_entries(directory, "vfa")}
    # A scanner export takes precedence over converted files in the same directory.
    formats = sorted(
        get_image_formats(),
        key=lambda candidate: (
            not (candidate.is_scanner_export and any(map(candidate.matches, entries)))
        ),
    )
    fallback = None
    for image_format in formats:
        files = image_format.list_files(directory, excluded)
        # A few images without sidecars may be masks beside the subdirectories of an export.
        if len(files) >= MIN_FRAME_COUNT or any(map(image_format.list_sidecars, files)):
            return image_format, files
        if files and image_format.is_scanner_export:
            return image_format, files
        fallback = fallback or ((image_format, files) if files else None)
    if fallback:
        return fallback
    raise KinfitError(
        f"{directory.absolute()} contains no dce.nii.gz, NIfTI frames, DICOM files or BIDS series; "
        "pass the path of a study."
    )


def _find_auxiliary_images(
    series_path: Path, study_directory: Path | None, options: AcquisitionOptions
) -> dict[str, AuxiliaryImage]:
    """Apply the precedence: options, a T1 map, VFA images, then BIDS derivatives."""
    images = {
        name: AuxiliaryImage((value,), format_flag(name))
        for name in (*_AUXILIARY_STEMS, "vfa")
        if isinstance(value := getattr(options, name), Path)
    }

    def add_image(name: str, paths: list[Path] | Path | None, source: str) -> None:
        if paths:
            images[name] = AuxiliaryImage(
                (paths,) if isinstance(paths, Path) else tuple(paths), source
            )

    def needs_t1() -> bool:
        return not (options.t1 is not None or options.concentration or {"t1", "vfa"} & set(images))

    if study_directory is not None:
        if needs_t1():
            add_image("t1", _find_image_by_stem(study_directory, "t1"), _STUDY_DIRECTORY_SOURCE)
        if needs_t1():
            add_image("vfa", find_entries(study_directory, "vfa"), _STUDY_DIRECTORY_SOURCE)
        for name in ("b1", "mask"):
            if getattr(options, name) is None:
                add_image(name, _find_image_by_stem(study_directory, name), _STUDY_DIRECTORY_SOURCE)
    elif bids.is_bids_file(series_path):
        if needs_t1():
            add_image("t1", bids.find_t1_map(series_path, is_derivative=False), "BIDS T1map")
        if needs_t1():
            add_image("vfa", bids.find_vfa_images(series_path), "BIDS VFA")
        if needs_t1():
            t1_map = bids.find_t1_map(series_path, is_derivative=True)
            add_image("t1", t1_map, "BIDS derivatives' T1map")
        if options.b1 is None:
            add_image("b1", bids.find_b1_map(series_path), "BIDS TB1map")
    return images
