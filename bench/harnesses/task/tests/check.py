import calendar
import runpy

is_leap = runpy.run_path("leap.py")["is_leap"]
wrong = [year for year in range(1, 2401) if is_leap(year) != calendar.isleap(year)]
assert not wrong, wrong
print("all years are right")
