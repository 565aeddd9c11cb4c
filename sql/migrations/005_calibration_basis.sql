-- A calibration records the constants that it corrects, and its runs, so that it can be fitted again over others.
ALTER TABLE raw.calibrations ADD constants VARCHAR[] DEFAULT [];
ALTER TABLE raw.calibrations ADD fitted_runs JSON DEFAULT '[]';
