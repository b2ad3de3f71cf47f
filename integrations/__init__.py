"""Callbacks that translate a trainer's hooks for gradwatch. Import the one for your trainer."""
