"""
@inproceedings{Buchholz2019,
  author = {Buchholz, Tim-Oliver and Jordan, Mareike and Pigino, Gaia and Jug, Florian},
  title = {Cryo-CARE: Content-Aware Image Restoration for Cryo-Transmission Electron Microscopy Data},
  booktitle = {IEEE International Symposium on Biomedical Imaging},
  journal = {IEEE ISBI},
  year = {2019},
  doi = {https://doi.org/10.1109/ISBI.2019.8759519}
}

@inproceedings{Krull2019,
  author = {Krull, Alexander and Buchholz, Tim-Oliver and Jug, Florian},
  title = {Noise2Void - Learning Denoising from Single Noisy Images},
  booktitle = {IEEE/CVF Conference on Computer Vision and Pattern Recognition},
  journal = {IEEE CVPR},
  year = {2019}
}

@inproceedings{Roels2016,
  author = {Roels, Joris and Aelterman, Jan and De Vylder, Jonas and Luong, Hiep and Saeys, Yvan and Philips, Wilfried},
  title = {Bayesian Deconvolution of Scanning Electron Microscopy Images Using Point-spread Function Estimation and Non-local Regularization},
  booktitle = {IEEE Engineering in Medicine and Biology Society},
  journal = {IEEE EMBC},
  year = {2016}
}

@article{Frangakis2001,
  author = {Frangakis, Achilleas S. and Hegerl, Reiner},
  title = {Noise Reduction in Electron Tomographic Reconstructions Using Nonlinear Anisotropic Diffusion},
  journal = {Journal of Structural Biology},
  year = {2001}
}

@article{Wiedemann2024,
  author = {Wiedemann, Simon and Heckel, Reinhard},
  title = {A deep learning method for simultaneous denoising and missing wedge reconstruction in cryogenic electron tomography},
  journal = {Nature Communications},
  volume = {15},
  year = {2024},
  doi = {https://doi.org/10.1038/s41467-024-51438-y}
}

@phdthesis{Buchholz2021,
  author = {Buchholz, Tim-Oliver},
  title = {Content-Aware Image Restoration Techniques without Ground Truth and Novel Ideas to Image Reconstruction},
  school = {Technische Universitat Dresden},
  journal = {PhD thesis, TU Dresden},
  year = {2021}
}
"""  # noqa: E501 - Scipion parses this docstring
