"""The JSON and slice endpoints of the page. None of them takes a path to read."""

from typing import Any

import msgspec
from flask import Blueprint, Response, request

from kinfit.cohort.review import Decision
from kinfit.errors import KinfitError
from kinfit.viewer import layers, panels
from kinfit.viewer.planes import describe_grid
from kinfit.viewer.refit import RefitForm
from kinfit.viewer.regions import Role
from kinfit.viewer.workspace import Workspace

_STUDY = "/studies/<int:index>"
_REGION = f"{_STUDY}/regions/<int:key>"


class _Stroke(msgspec.Struct):
    voxels: list[int]
    is_erasing: bool = False


class _RegionUpdate(msgspec.Struct):
    name: str
    role: Role


class _Output(msgspec.Struct):
    directory: str


class _Review(msgspec.Struct):
    decision: Decision | None
    comment: str = ""


def create_json_response(value: Any, status: int = 200) -> Response:
    """Encode `value`, with arrays as lists and non-finite numbers as null."""
    body = msgspec.json.encode(value, enc_hook=lambda array: array.tolist())
    return Response(body, status, mimetype="application/json")


def create_api(workspace: Workspace) -> Blueprint:
    api = Blueprint("api", __name__)
    _add_workspace_routes(api, workspace)
    _add_display_routes(api, workspace)
    _add_region_routes(api, workspace)
    _add_refit_routes(api, workspace)
    return api


def _decode_body[T](schema: type[T]) -> T:
    try:
        return msgspec.json.decode(request.get_data(), type=schema)
    except msgspec.DecodeError as error:
        raise KinfitError(f"The request is invalid: {error}.") from None


def _respond_with_state(workspace: Workspace, index: int, **fields: Any) -> Response:
    return create_json_response(panels.describe_state(workspace.get_session(index)) | fields)


def _add_workspace_routes(api: Blueprint, workspace: Workspace) -> None:
    @api.get("/studies")
    def list_studies() -> Response:
        return create_json_response(workspace.describe_studies())

    @api.post(f"{_STUDY}/open")
    def open_study(index: int) -> Response:
        session = workspace.open_session(index)
        map_name = session.stored.initial_map_name
        cursor = layers.find_initial_voxel(session, map_name)
        grid = describe_grid(session.stored.grid)
        return create_json_response({"grid": grid, "map": map_name, "cursor": cursor})

    @api.get(f"{_STUDY}/state")
    def get_state(index: int) -> Response:
        return _respond_with_state(workspace, index)

    @api.post(f"{_STUDY}/review")
    def review_study(index: int) -> Response:
        review = _decode_body(_Review)
        workspace.review_study(index, review.decision, review.comment)
        return create_json_response(workspace.describe_studies())


def _add_display_routes(api: Blueprint, workspace: Workspace) -> None:
    @api.get("/colormaps")
    def get_colormaps() -> Response:
        return create_json_response(layers.build_colormaps())

    @api.get(f"{_STUDY}/layers/<layer>")
    def get_layer(index: int, layer: str) -> Response:
        return create_json_response(layers.describe_layer(workspace.get_session(index), layer))

    @api.get(f"{_STUDY}/layers/<layer>/<int:axis>/<int:slice_index>")
    def get_slice(index: int, layer: str, axis: int, slice_index: int) -> Response:
        values = layers.compute_slice(workspace.get_session(index), layer, axis, slice_index)
        return Response(values.tobytes(), mimetype="application/octet-stream")

    @api.get(f"{_STUDY}/voxels/<int:i>/<int:j>/<int:k>")
    def get_voxel(index: int, i: int, j: int, k: int) -> Response:
        return create_json_response(panels.describe_voxel(workspace.get_session(index), (i, j, k)))

    @api.get(f"{_STUDY}/aifs")
    def get_aifs(index: int) -> Response:
        return create_json_response(panels.describe_aifs(workspace.get_session(index)))


def _add_region_routes(api: Blueprint, workspace: Workspace) -> None:
    @api.post(f"{_STUDY}/regions")
    def add_region(index: int) -> Response:
        region = workspace.get_session(index).editor.add_region()
        return _respond_with_state(workspace, index, added_key=region.key)

    @api.get(_REGION)
    def get_region(index: int, key: int) -> Response:
        return create_json_response(panels.describe_region(workspace.get_session(index), key))

    @api.put(_REGION)
    def update_region(index: int, key: int) -> Response:
        update = _decode_body(_RegionUpdate)
        workspace.get_session(index).editor.update_region(key, update.name, update.role)
        return _respond_with_state(workspace, index)

    @api.delete(_REGION)
    def delete_region(index: int, key: int) -> Response:
        workspace.get_session(index).editor.delete_region(key)
        return _respond_with_state(workspace, index)

    @api.post(f"{_REGION}/strokes")
    def apply_stroke(index: int, key: int) -> Response:
        stroke, editor = _decode_body(_Stroke), workspace.get_session(index).editor
        editor.apply_stroke(key, stroke.voxels, is_erasing=stroke.is_erasing)
        return _respond_with_state(workspace, index)

    @api.post(f"{_STUDY}/regions/undo")
    def undo_edit(index: int) -> Response:
        workspace.get_session(index).editor.undo_edit()
        return _respond_with_state(workspace, index)

    @api.post(f"{_STUDY}/regions/redo")
    def redo_edit(index: int) -> Response:
        workspace.get_session(index).editor.redo_edit()
        return _respond_with_state(workspace, index)

    @api.post(f"{_STUDY}/regions/save")
    def save_regions(index: int) -> Response:
        saved = workspace.get_session(index).save_regions(_decode_body(_Output).directory)
        return _respond_with_state(workspace, index, saved_regions=saved)


def _add_refit_routes(api: Blueprint, workspace: Workspace) -> None:
    @api.post(f"{_STUDY}/refit")
    def start_refit(index: int) -> Response:
        workspace.get_session(index).start_refit(_decode_body(RefitForm))
        return _respond_with_state(workspace, index)

    @api.delete(f"{_STUDY}/refit")
    def discard_refit(index: int) -> Response:
        session = workspace.get_session(index)
        if session.jobs.name == "refit":
            session.jobs.cancel_job()
        session.discard_refit()
        return _respond_with_state(workspace, index)

    @api.post(f"{_STUDY}/refit/save")
    def save_refit(index: int) -> Response:
        workspace.get_session(index).start_saving(_decode_body(_Output).directory)
        return _respond_with_state(workspace, index)
