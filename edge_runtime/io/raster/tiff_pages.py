"""TIFF files with one page for each band, of which GDAL would read only the first."""

from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

import tifffile
from rasterio.dtypes import dtype_rev, typename_fwd
from rasterio.io import DatasetReader

from edge_runtime.core.errors import InputError
from edge_runtime.io.raster.envi_header import MAX_BANDS

_MAX_DESCRIPTION_LENGTH = 200  # characters


def build_multipage_vrt(path: Path, first_page: DatasetReader) -> str | None:
    """Return the XML of a VRT whose bands are the pages of `path`, or None for an ordinary TIFF.

    Masks, and pages whose shape or type differs from that of `first_page`, are omitted.
    """
    if first_page.count != 1 or not first_page.subdatasets:
        return None
    try:
        with tifffile.TiffFile(path) as file:
            pages = [page.aspage() for page in file.pages[: MAX_BANDS + 1]]
            pages = [
                page
                for page in pages
                if page.shape == first_page.shape and page.dtype == pages[0].dtype and not page.is_mask
            ]
            names = (file.imagej_metadata or {}).get("Labels") or [
                page.tags.valueof("PageName") or page.description for page in pages
            ]
    except Exception as error:  # tifffile raises errors of many types for a truncated or corrupt file
        raise InputError(f"{path}: its pages are cut short or damaged; copy it again") from error
    if len(pages) > MAX_BANDS:
        raise InputError(f"{path}: it is over the limit of {MAX_BANDS:,} pages")
    vrt = Element("VRTDataset", rasterXSize=str(first_page.width), rasterYSize=str(first_page.height))
    if first_page.crs:
        SubElement(vrt, "SRS").text = first_page.crs.to_wkt()
        SubElement(vrt, "GeoTransform").text = ", ".join(map(str, first_page.transform.to_gdal()))
    if len(names) != len(pages):
        names = [""] * len(pages)
    for page, name in zip(pages, names, strict=True):
        band = SubElement(vrt, "VRTRasterBand", dataType=typename_fwd[dtype_rev[first_page.dtypes[0]]])
        SubElement(band, "Description").text = "".join(filter(str.isprintable, str(name)[:_MAX_DESCRIPTION_LENGTH]))
        if first_page.nodata is not None:
            SubElement(band, "NoDataValue").text = str(first_page.nodata)
        source = SubElement(SubElement(band, "SimpleSource"), "SourceFilename")
        source.text = f"GTIFF_DIR:off:{page.offset}:{path.absolute()}"
    return tostring(vrt, "unicode") if len(pages) > 1 else None
