from ._car_on_the_hill import CarOnTheHill as CarOnTheHill
from ._replacement import Replacement as Replacement
