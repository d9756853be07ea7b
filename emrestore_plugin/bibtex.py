"""
@inproceedings{Buchholz2019,
  author = {Buchholz, Tim-Oliver and Jordan, Mareike and Pigino, Gaia and Jug, Florian},
  title = {Cryo-CARE: Content-Aware Image Restoration for Cryo-Transmission Electron Microscopy Data},
  booktitle = {IEEE International Symposium on Biomedical Imaging},
  journal = {IEEE ISBI},
  year = {2019},
  doi = {https://doi.org/10.1109/ISBI.2019.8759519}
}

@phdthesis{Buchholz2021,
  author = {Buchholz, Tim-Oliver},
  title = {Content-Aware Image Restoration Techniques without Ground Truth and Novel Ideas to Image Reconstruction},
  school = {Technische Universitat Dresden},
  journal = {PhD thesis, TU Dresden},
  year = {2021}
}
"""  # noqa: E501 - Scipion parses this docstring
