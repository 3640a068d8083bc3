import pytest

from landgauge.errors import LandgaugeError
from landgauge.sensors.overrides import read_wavelengths
from tests.sensors.products import write_text


@pytest.mark.parametrize(
    "text",
    [
        "482.5\n660\n1650\n",
        "\ufeff0.4825\r\n\r\n0.66\r\n1.65",
        "482.5, 660, 1650",
        "482.5 nm\n660 nm\n1 650 nm",
        "[482.5,\n 660, 1650]",
        "ENVI\nbands = 3\nwavelength = {\n 0.4825, 0.66,\n 1.65}\nfwhm = {1, 2, 3}",
        "# centres, as of 2024\n4.825e2\n660\n1650\n",
        "Wavelength (µm)\n0,4825\n0,66\n1,65\n",
        "1,482.5\n2,660\n3,1650\n",
        "1  482.5  10\n2  660  10\n3  1650  20\n",
        "band wavelength (nm) fwhm (nm)\n1 482.5 10\n2 660 10\n3 1650 20\n",
        "Wavelengths of flight 7;;\n\nband;FWHM_nm;CentreWavelength\n1;10;482,5\n2;10;660\n3;20;1.650,0\n;;\nEnd;;",
        'name,wavelength\n,nm\n"blue, wide",482.5\nred,660\nswir,"1,650"\n',
        "band\twavelength_nm\twavelength_nm_as_listed\n3\t1650\t1660\n1\t482.5\t490\n2\t660\t670\n",
        "Bande;Longueur d'onde\nB1;482,5\nB2;660\nB3;1650\n",
    ],
)
def test_lists_and_tables_as_people_save_them(tmp_path, text):
    assert read_wavelengths(write_text(tmp_path / "bands.csv", text)) == pytest.approx([482.5, 660, 1650])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no numbers"),
        ("450,520\n520,600\n", "line 1 is either two numbers or one"),
        ("450;520\n520;600\n630;690.5", "2 of its 2 columns"),
        ("wavelength_old,wavelength_new\n450,451\n520,521\n", "wavelength_old and wavelength_new"),
        ("band,wavelength\n1,450\n2,n/a\n3,660\n", "line 3 has 'n/a'"),
        ("wavelength\nNaN\n560\n660\n", "line 2 has 'NaN'"),
        ("450\n-560\n660\n", "line 2"),
        ("450\n0\n", "not a wavelength"),
    ],
)
def test_a_doubtful_file_is_refused(tmp_path, text, message):
    with pytest.raises(LandgaugeError, match=rf"bands\.csv: .*{message}"):
        read_wavelengths(write_text(tmp_path / "bands.csv", text))


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(LandgaugeError, match=r"absent\.csv"):
        read_wavelengths(tmp_path / "absent.csv")


def test_a_file_past_the_limit_is_refused(tmp_path):
    with pytest.raises(LandgaugeError, match="over 1,000,000 bytes"):
        read_wavelengths(write_text(tmp_path / "bands.csv", "450\n" * 250_000 + "5"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_text_encodings(tmp_path, encoding):
    (tmp_path / "bands.txt").write_bytes("bande\twavelength (µm)\r\nB1\t0.45\r\nB2\t0.86\r\n".encode(encoding))
    assert read_wavelengths(tmp_path / "bands.txt") == pytest.approx([450, 860])
