"""Running a job or a sweep: the steps that both front ends share."""
