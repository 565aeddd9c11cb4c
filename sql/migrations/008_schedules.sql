-- The pipeline schedule. 1f1b stands for the interleaved one too, which vpp tells apart.
ALTER TABLE raw.candidates ADD schedule VARCHAR DEFAULT '1f1b';
ALTER TABLE raw.rejections ADD schedule VARCHAR DEFAULT '1f1b';
